"""Hardware facts, and the judges that decide whether a change pays."""
