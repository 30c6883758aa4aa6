# Goes on from the count in the Snapshot of snapshot.yaml. Its containers must be those of source.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: counter-restored
  annotations:
    tiffin.dev/restore-from: counter-saved
spec:
  runtimeClassName: tiffin
  containers:
    - name: main
      image: lab.test/busybox:latest
      imagePullPolicy: IfNotPresent
      command: [sh, -c, 'trap exit TERM; while sleep 1; do echo "$(hostname) $((n += 1))"; done']
