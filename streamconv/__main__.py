from streamconv.cli.main import main

main()
