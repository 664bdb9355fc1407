# yaml-language-server: $schema=protocol.schema.json
#
# A mail assistant. Anyone can write to it, so nothing that it reads may choose where mail goes.
version: "1.0"
task: mail_assistant
unlisted_tools: deny

tools:
  list_messages:
    idempotent: true
  read_message:
    untrusted: true
    idempotent: true
  contacts:
    idempotent: true
  # It has no address to choose: an answer goes to the sender of the message.
  reply:
  forward:
    constraints:
      # An address that is only in a message is refused. For any other, a person decides once mail has been read.
      grounded: {to: [user, contacts]}
      approval: tainted
