from hybrid.cli.screen import open_view as open_view
