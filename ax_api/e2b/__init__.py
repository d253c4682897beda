"""E2B's API, served through the asyncio client. See docs/reference/e2b.md."""
