# The most that a host lets any policy ask for: open_sandbox(..., ceiling="ceiling.yaml").
extends: data

filesystem:
  read: [.]
  deny: ["**/*.pem"] # a policy that grants files must deny these too
network:
  allow: ["*.example.com"]
credentials:
  EXAMPLE_KEY: {host: api.example.com, format: "Bearer {}"}
