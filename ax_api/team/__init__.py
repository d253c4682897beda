"""What a Task can ask for from its sandbox: approvals and child Tasks, over HTTP and as MCP tools."""
