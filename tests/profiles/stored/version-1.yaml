# Every key that the first release had. Never edit this file.
version: 1
provider: landlock
default: analysis
learn: false
profiles:
  analysis:
    extends: notebook
    expose-ro: [~/datasets]
    expose-rw: out
    ignore: ["*.pem"]
    env: {MODE: "${MODE:-test}", "MYAPP_*": "${MYAPP_*}"}
    unenv: [MYAPP_TOKEN]
    net:
      - example.org:80,8000-8100
      - DENY|*|*.ads.example|*|OUT
      - ALLOW|tcp|127.0.0.1|8050|IN
      - {host: api.example.org, methods: [GET], paths: ["/v1/*"], query: {lang: [en]}, headers: {X-Team: "red*"}}
    secrets:
      KEY: {from-env: KEY, hosts: [api.example.org]}
    on-denial: ask
    checkpoint: true
    outputs: trusted
    max-memory: 2GB
    max-processes: 99
    max-output: 1MiB
    max-disk: 1GB
  formulas:
    state: private
    provider: bwrap
    python-import: [math]
    python-api: [ALLOW:threads, DENY:os.system]
    eval-syntax: [arith, DENY:Pow]
    eval-call: [len]
    eval-attribute: [str-methods, DENY:encode]
    eval-import: [math]
    eval-magic: [__name__]
    eval-timeout: 3s
    eval-max-iterations: 5_000
    eval-max-call-depth: 30
    eval-max-depth: 9
    eval-max-nodes: 99
    eval-max-alloc: 1MB
    eval-max-leaked-threads: 1
    eval-namespace: closed
