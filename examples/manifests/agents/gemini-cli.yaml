# Gemini CLI as a Task. It asks for approval through the built-in MCP server, and then writes a file.
#   ax create secret gemini --from-literal key="$GEMINI_API_KEY"
#   ax apply -f gemini-cli.yaml
#   ax get approvals gemini-cli; ax approve gemini-cli
#   ax wait task gemini-cli --for Completed; ax outputs gemini-cli -o results
apiVersion: ax.io/v1alpha1
kind: Model
metadata:
  name: gemini-cli
spec:
  provider: google
  model: gemini-3.8-flash
  secretKey: {name: gemini, key: key}
---
apiVersion: ax.io/v1alpha1
kind: Gateway
metadata:
  name: gemini-cli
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
  name: gemini-cli
spec:
  files:
    - path: package.json
      content: '{"dependencies": {"@google/gemini-cli": "0.72.0"}}'
    - path: .gemini/settings.json
      content: |
        {
          "security": {"auth": {"selectedType": "gemini-api-key"}},
          "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
          "privacy": {"usageStatisticsEnabled": false},
          "telemetry": {"enabled": false},
          "tools": {"exclude": ["google_web_search", "web_fetch"]},
          "mcpServers": {"ax": {"httpUrl": "http://127.0.0.1/metadata/v1alpha1/ax/mcp", "timeout": 600000}}
        }
  setup:
    commands:
      - npm install --no-audit --no-fund --no-update-notifier --ignore-scripts
---
apiVersion: ax.io/v1alpha1
kind: Workspace
metadata:
  name: gemini-cli-project
spec:
  # Clone your own repository here, with `git`.
  files:
    - path: README.md
      content: A project about waiting.
---
apiVersion: ax.io/v1alpha1
kind: Task
metadata:
  name: gemini-cli
spec:
  image: ax.internal/dev
  workspaces:
    - name: gemini-cli-project
    - {name: gemini-cli, path: /opt/agent}
  gateway: {name: gemini-cli}
  models: [gemini-cli]
  budget: {maxTokens: 2000000}
  resources:
    limits: {memory: 2Gi}
  outputs: [haiku.txt]
  env:
    - {name: GEMINI_CLI_HOME, value: /opt/agent}
    - {name: GEMINI_CLI_TRUST_WORKSPACE, value: "true"} # Otherwise it refuses to run unattended.
  command:
    - /opt/agent/node_modules/.bin/gemini
    - --approval-mode=yolo
    - --prompt
    - Ask with request_approval whether you may write haiku.txt. If so, write a haiku about this project there.
