# Counts in a shell variable, which exists nowhere but in the memory of its process.
apiVersion: v1
kind: Pod
metadata:
  name: counter
spec:
  runtimeClassName: tiffin
  containers:
    - name: main
      image: lab.test/busybox:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, 'trap exit TERM; while sleep 1; do echo "$(hostname) $((n += 1))"; done']
