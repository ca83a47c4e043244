from weightcast.cli import main

main()
