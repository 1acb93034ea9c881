"""Persistence: journals, the catalog, series and files.

Import the submodules by name. A process that only writes needs `link` and
`intake.journal`, and so never pays for importing SQLAlchemy.
"""
