- id: tensorio-check
  name: tensorio check
  description: Check the models that a commit touches.
  entry: tensorio check --changed
  language: python
  types_or: [file, symlink]
  types: []
  require_serial: true
