from ax_api.cli import main

main()
