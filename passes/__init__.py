"""The built-in passes. They use only `rewriter.pass_api`; phases.toml says when each runs."""
