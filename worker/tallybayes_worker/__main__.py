from tallybayes_worker.cli import main

main()
