"""The providers' APIs. A new one is an `ApiRequest` and a line here."""

from governor_http.formats.base import ApiRequest

FORMATS: tuple[type[ApiRequest], ...] = ()
