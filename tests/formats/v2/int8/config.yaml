data:
  train: log.parquet
  valid: null
  items: items.parquet
  csv:
    decimal: null
    date_format: null
columns:
  page: page
  item: item
  position: position
  user: user
  time: time
  price: price
  weight: null
  boost: null
  upstream_rank: null
  shuffled: null
labels:
- click
- order
gains: {}
groups:
  user:
    country:
      kind: category
      encoding: piecewise
      bins: 8
      binning: quantile
      dim: 16
      max_length: 50
      min_count: 5
      max_ids: 1000000
      model: null
    age:
      kind: number
      encoding: linear
      bins: 8
      binning: quantile
      dim: 16
      max_length: 50
      min_count: 5
      max_ids: 1000000
      model: null
  item:
    item:
      kind: category
      encoding: piecewise
      bins: 8
      binning: quantile
      dim: 16
      max_length: 50
      min_count: 5
      max_ids: 1000000
      model: null
    brand:
      kind: category
      encoding: piecewise
      bins: 8
      binning: quantile
      dim: 16
      max_length: 50
      min_count: 5
      max_ids: 1000000
      model: null
    price:
      kind: number
      encoding: bucket
      bins: 8
      binning: quantile
      dim: 16
      max_length: 50
      min_count: 5
      max_ids: 1000000
      model: null
    tags:
      kind: tags
      encoding: piecewise
      bins: 8
      binning: quantile
      dim: 16
      max_length: 4
      min_count: 5
      max_ids: 1000000
      model: null
  cross:
    quality:
      kind: number
      encoding: piecewise
      bins: 8
      binning: quantile
      dim: 16
      max_length: 50
      min_count: 5
      max_ids: 1000000
      model: null
  behaviour:
    before:
      kind: history
      encoding: piecewise
      bins: 8
      binning: quantile
      dim: 16
      max_length: 6
      min_count: 5
      max_ids: 1000000
      model: null
  vectors:
    vec:
      kind: vector
      encoding: piecewise
      bins: 8
      binning: quantile
      dim: 16
      max_length: 50
      min_count: 5
      max_ids: 1000000
      model: null
  query:
    query:
      kind: text
      encoding: piecewise
      bins: 8
      binning: quantile
      dim: 16
      max_length: 50
      min_count: 5
      max_ids: 1000000
      model: null
model:
  width: 8
  layers: 2
  heads: 2
  ffn: 32
  tokenizer: group
  mixer: linear
  energy_norm: true
  funnel: true
  gates:
  - x
  - q
  - k
  tokens: {}
  derived:
  - matches
  - rates
  - relative
  - above
  residual: true
  position_bias: null
rank:
  value:
    gmv: 1.0
  rules:
  - column: brand
    at_most: 1
    within: 2
  - column: tags
    exclude:
    - u4
  depth: 100
train:
  epochs: 2
  seed: 0
  order: shuffled
  checkpoint_steps: 500
  batch_size: 768
  learning_rate: 0.003
  patience: 2
