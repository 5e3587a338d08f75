# What decides a page besides the model. Servers take up a change within a second.
rules: []  # such as {column: recalled, exclude: [true]}
explore: 0.05  # the share of the pages that are shuffled, which measures position bias
arms:  # the other visitors get the live version. To launch, lower the share to a lasting holdback of 0.05
  old: {model: upstream, share: 0.5}
