# A Task that counts in memory. After a suspend and a resume it carries on from the same number.
apiVersion: ax.io/v1alpha1
kind: Task
metadata:
  name: hello
spec:
  debug: true  # Allows `ax ssh`.
  command:
    - sh
    - -c
    - |
      echo "hello from a sandbox"
      n=0
      while true; do
        n=$((n + 1))
        echo "$n" >> count.txt
        sleep 1
      done
