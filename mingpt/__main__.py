from mingpt.cli import main

main()
