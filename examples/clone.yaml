# Goes on from the count that the pod in source.yaml has reached. Its containers must be the same.
apiVersion: v1
kind: Pod
metadata:
  name: counter-clone
  annotations:
    tiffin.dev/fork-from: counter
spec:
  runtimeClassName: tiffin
  containers:
    - name: main
      image: lab.test/busybox:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, 'trap exit TERM; while sleep 1; do echo "$(hostname) $((n += 1))"; done']
