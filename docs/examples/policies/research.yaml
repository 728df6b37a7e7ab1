# Tools that analyse the files of this folder. Only `fetch` reaches the network, and it never holds the key.
extends: [data, base.yaml]

filesystem:
  read: [.]

tools:
  fetch:
    network:
      allow:
        - {host: api.example.com, methods: [GET], paths: ["/v1/*"]}
    credentials:
      EXAMPLE_KEY: {host: api.example.com, format: "Bearer {}"}
    limits: {timeout: 10s, memory: 256MiB}
