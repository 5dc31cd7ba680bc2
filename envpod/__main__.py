from envpod.cli import main

main()
