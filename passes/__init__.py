"""The built-in passes. They use only `rewriter.pass_api`, as a pass from another package does."""
