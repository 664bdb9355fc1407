"""Chat completions that are posted with no SDK."""

import json

from tests.support.providers.clients.base import API_KEY, PROMPT, Client, Result, chat_text, user


class _PlainClient(Client):
    model = "gpt-4o"
    retrying_modes = ()

    def request(self, prompt, **fields):
        body = {"model": self.model, "messages": user(prompt), **self.limit("max_tokens"), **fields}
        headers = {"Authorization": f"Bearer {API_KEY}"}
        return {"url": f"{self.url}/v1/chat/completions", "json": body, "headers": headers}


class HttpxPost(_PlainClient):
    name = "httpx"

    def invoke(self, prompt=PROMPT):
        import httpx

        return _from_body(httpx.post(**self.request(prompt), timeout=self.timeout).raise_for_status().json())

    def stream(self, prompt=PROMPT):
        import httpx

        with httpx.stream("POST", **self.request(prompt, stream=True), timeout=self.timeout) as response:
            return _from_lines(response.raise_for_status().iter_lines())

    async def ainvoke(self, prompt=PROMPT):
        async with self._session() as session:
            return _from_body((await session.post(**self.request(prompt))).raise_for_status().json())

    async def astream(self, prompt=PROMPT):
        async with (
            self._session() as session,
            session.stream("POST", **self.request(prompt, stream=True)) as response,
        ):
            return _from_lines([line async for line in response.raise_for_status().aiter_lines()])

    def _session(self):
        import httpx

        return httpx.AsyncClient(timeout=self.timeout)


class RequestsPost(_PlainClient):
    name = "requests"

    def invoke(self, prompt=PROMPT):
        return _from_body(self._post(self.request(prompt)).json())

    def stream(self, prompt=PROMPT):
        with self._post(self.request(prompt, stream=True), stream=True) as response:
            return _from_lines(line.decode() for line in response.iter_lines())

    def _post(self, request, **options):
        import requests

        response = requests.post(**request, timeout=self.timeout, **options)
        response.raise_for_status()
        return response


class AiohttpPost(_PlainClient):
    name = "aiohttp"

    async def ainvoke(self, prompt=PROMPT):
        async with self._session() as session, session.post(**self.request(prompt)) as response:
            return _from_body(await response.json())

    async def astream(self, prompt=PROMPT):
        async with self._session() as session, session.post(**self.request(prompt, stream=True)) as response:
            return _from_lines([line.decode() async for line in response.content])

    def _session(self):
        import aiohttp

        return aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout(self.timeout))


def _from_body(body):
    return Result(chat_text(body), [body])


def _from_lines(lines):
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    # As in the SDKs, a member that is null is the same as one that is absent.
    chunks = [{key: value for key, value in chunk.items() if value is not None} for chunk in chunks]
    return Result("".join(map(chat_text, chunks)), chunks)
