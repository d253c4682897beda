# A Task that works on a prepared Workspace and ends.
#   ax wait task word-count --for Completed
#   ax cp word-count:result.txt .
apiVersion: ax.io/v1alpha1
kind: Workspace
metadata:
  name: notes
spec:
  files:
    - path: notes.txt
      content: |
        a waiting agent costs storage
        a waiting agent holds no process
  setup:
    commands:
      - tr ' ' '\n' < notes.txt > words.txt
---
apiVersion: ax.io/v1alpha1
kind: Task
metadata:
  name: word-count
  labels:
    example: job
spec:
  workspaces:
    - name: notes
  env:
    - name: TOP
      value: 3
  resources:
    requests: {cpu: 250m, memory: 64Mi}
    limits: {memory: 256Mi}
  command: [sh, -c, 'sort words.txt | uniq -c | sort -rn | head -n "$TOP" | tee result.txt']
