extends: strict
