# What a team's policies share. Others build on it with `extends: base.yaml`.
filesystem:
  deny: ["**/*.pem", "**/*.key"]
env:
  TZ: UTC
limits:
  timeout: 1m
