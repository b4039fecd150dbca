from acp_host.cli import main

main()
