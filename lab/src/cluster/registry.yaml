version: 0.1
log: {level: warn}
http: {addr: "@REGISTRY@"}
storage:
  filesystem: {rootdirectory: .}
  delete: {enabled: true}
