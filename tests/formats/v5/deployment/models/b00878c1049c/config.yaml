data:
  train: null
  valid: null
  items: null
  csv:
    decimal: null
    date_format: null
  skip_unshown: false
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
  revenue: null
  product: null
  visitor: null
  surface: null
labels:
- click
- order
gains: {}
amounts: {}
events: {}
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
      prompt: null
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
      prompt: null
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
      prompt: null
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
      prompt: null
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
      prompt: null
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
      prompt: null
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
      prompt: null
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
      prompt: null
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
      prompt: null
model:
  width: 8
  layers: 1
  heads: 2
  ffn: 16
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
  - crosses
  factors: 16
  residual: true
  position_bias: null
rank:
  value:
    gmv: 1.0
  rules: []
  depth: 100
  competition: auto
gate: []
train:
  epochs: 2
  seed: 0
  order: shuffled
  checkpoint_steps: 500
  batch_size: 768
  learning_rate: 0.003
  weight_decay: 0.4
  patience: 2
