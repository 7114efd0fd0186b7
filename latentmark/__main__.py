from latentmark.cli import main

main()
