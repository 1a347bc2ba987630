# The image that you have built from the Dockerfile, with its tag.
image: ""
imagePullSecrets: []

# The text of longplay.toml. Give it with --set-file settings=longplay.toml, and keep secrets out of it.
settings: ""

# A Secret of yours. Each of its keys becomes a variable, such as LONGPLAY_KAFKA__SASL_PASSWORD. It must have
# LONGPLAY_SERVE__TOKEN and LONGPLAY_WORKER__SIGNING_KEY.
secret: ""

# Another, whose keys become files in /etc/longplay-files, such as the certificates that the settings name.
filesSecret: ""

serviceAccountName: ""

topics:
  # Whether `longplay topics create` runs before each install and upgrade.
  create: true

# Each entry is a Deployment. With no agents named, its workers run all.
workers:
  all:
    agents: []
    replicas: 1
    resources:
      requests: { cpu: "1", memory: 2Gi }

# Each worker's state folder, which is a cache of Kafka. It is on the node's disk, unless you name a storage class.
state:
  size: 10Gi
  storageClassName: ""

server:
  replicas: 2
  resources:
    requests: { cpu: "1", memory: 2Gi }

podAnnotations: {}
nodeSelector: {}
tolerations: []
