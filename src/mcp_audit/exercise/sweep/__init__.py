"""The sweep: runs one client command once for each fault scenario."""
