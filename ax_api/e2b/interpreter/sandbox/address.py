"""Where the interpreter's server is, and what the E2B endpoint tells it about each request."""

PORT = 49999
# The endpoint drops every `e2b-sandbox-` header that a caller sends, so these two are its own.
VARIABLES_HEADER = "e2b-sandbox-variables"  # The sandbox's `envs`, as JSON.
VISITOR_HEADER = "e2b-sandbox-visitor"  # The caller knows the sandbox's id, but lacks its access token.
