from mcp_audit.cli.main import main

main()
