"""The module, DataModule, strategies, checkpoint IO and callbacks that Lightning runs."""
