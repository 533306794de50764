"""`surefoot report`: from run folders to one offline HTML page."""
