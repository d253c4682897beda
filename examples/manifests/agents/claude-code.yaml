# Claude Code as a Task. It asks for approval through the built-in MCP server, and then writes a file.
#   ax create secret anthropic --from-literal key="$ANTHROPIC_API_KEY"
#   ax apply -f claude-code.yaml
#   ax get approvals claude-code; ax approve claude-code
#   ax wait task claude-code --for Completed; ax outputs claude-code -o results
apiVersion: ax.io/v1alpha1
kind: Model
metadata:
  name: claude-code
spec:
  provider: anthropic
  model: claude-sonnet-5
  secretKey: {name: anthropic, key: key}
---
apiVersion: ax.io/v1alpha1
kind: Gateway
metadata:
  name: claude-code
spec:
  egress:
    allowlist:
      hosts:
        # For the install. Before the agent sees private files, narrow it to your npm registry's host.
        - {host: "*", port: 443}
---
apiVersion: ax.io/v1alpha1
kind: Workspace
metadata:
  name: claude-code
spec:
  files:
    - path: package.json
      content: '{"dependencies": {"@anthropic-ai/claude-code": "2.1.358"}}'
    - path: mcp.json
      content: '{"mcpServers": {"ax": {"type": "http", "url": "http://127.0.0.1/metadata/v1alpha1/ax/mcp"}}}'
  setup:
    commands:
      - npm install --no-audit --no-fund --no-update-notifier
---
apiVersion: ax.io/v1alpha1
kind: Workspace
metadata:
  name: claude-code-project
spec:
  # Clone your own repository here, with `git`.
  files:
    - path: README.md
      content: A project about waiting.
---
apiVersion: ax.io/v1alpha1
kind: Task
metadata:
  name: claude-code
spec:
  image: ax.internal/dev
  workspaces:
    - name: claude-code-project
    - {name: claude-code, path: /opt/agent}
  gateway: {name: claude-code}
  models: [claude-code]
  budget: {maxTokens: 2000000}
  resources:
    limits: {memory: 2Gi}
  outputs: [haiku.txt]
  env:
    - {name: IS_SANDBOX, value: "1"} # Lets root run it unattended.
    - {name: CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC, value: "1"} # No telemetry or updates.
    - {name: MCP_TOOL_TIMEOUT, value: "600000"} # An approval waits for a person.
  command:
    - /opt/agent/node_modules/.bin/claude
    - --mcp-config=/opt/agent/mcp.json
    - --disallowed-tools=WebSearch # No budget can cover a tool that the provider runs.
    - --dangerously-skip-permissions
    - --print
    - Ask with request_approval whether you may write haiku.txt. If so, write a haiku about this project there.
