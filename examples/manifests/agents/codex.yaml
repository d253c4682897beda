# Codex as a Task. It asks for approval through the built-in MCP server, and then writes a file.
#   ax create secret openai --from-literal key="$OPENAI_API_KEY"
#   ax apply -f codex.yaml
#   ax get approvals codex; ax approve codex
#   ax wait task codex --for Completed; ax outputs codex -o results
apiVersion: ax.io/v1alpha1
kind: Model
metadata:
  name: codex
spec:
  provider: openai
  model: gpt-5.5
  secretKey: {name: openai, key: key}
---
apiVersion: ax.io/v1alpha1
kind: Gateway
metadata:
  name: codex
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
  name: codex
spec:
  files:
    - path: package.json
      content: '{"dependencies": {"@openai/codex": "0.177.4"}}'
    - path: home/config.toml
      content: |
        check_for_update_on_startup = false
        web_search = "disabled" # No budget can cover a tool that the provider runs.
        analytics.enabled = false
        feedback.enabled = false
        otel.metrics_exporter = "none"
        features.plugins = false # It would fetch their catalog.
        features.apps = false

        [projects."/workspace/codex-project"]
        trust_level = "trusted" # So that it reads the Workspace's MCP servers.

        [mcp_servers.ax]
        url = "http://127.0.0.1/metadata/v1alpha1/ax/mcp"
        required = true
        startup_timeout_sec = 120
        tool_timeout_sec = 600 # An approval waits for a person.
  setup:
    commands:
      - npm install --no-audit --no-fund --no-update-notifier --ignore-scripts
---
apiVersion: ax.io/v1alpha1
kind: Workspace
metadata:
  name: codex-project
spec:
  # Clone your own repository here, with `git`.
  files:
    - path: README.md
      content: A project about waiting.
---
apiVersion: ax.io/v1alpha1
kind: Task
metadata:
  name: codex
spec:
  image: ax.internal/dev
  workspaces:
    - name: codex-project
    - {name: codex, path: /opt/agent}
  gateway: {name: codex}
  models: [codex]
  budget: {maxTokens: 2000000}
  resources:
    limits: {memory: 2Gi}
  outputs: [haiku.txt]
  env:
    - {name: CODEX_HOME, value: /opt/agent/home}
  command:
    - sh
    - -c
    # Codex reads none of these three variables itself.
    - >-
      CODEX_API_KEY="$OPENAI_API_KEY" exec /opt/agent/node_modules/.bin/codex exec
      --config openai_base_url="$OPENAI_BASE_URL" --model "$OPENAI_MODEL"
      --dangerously-bypass-approvals-and-sandbox --skip-git-repo-check "$0"
    - Ask with request_approval whether you may write haiku.txt. If so, write a haiku about this project there.
