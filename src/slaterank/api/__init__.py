"""The commands as Python functions. Each imports what it needs, so that `import slaterank` brings no torch."""
