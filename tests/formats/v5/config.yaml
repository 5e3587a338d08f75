columns:
  page: page
  item: item
  position: position
  user: user
  time: time
  price: price
  upstream_rank: upstream_rank
  revenue: paid
labels:
- click
- order
groups:
  user:
    country:
      kind: category
    age:
      kind: number
      encoding: linear
  item:
    item:
      kind: category
    brand:
      kind: category
    price:
      kind: number
      encoding: bucket
    tags:
      kind: tags
      max_length: 4
  cross:
    quality:
      kind: number
  behaviour:
    before:
      kind: history
      max_length: 6
  vectors:
    vec:
      kind: vector
  query:
    query: text
  upstream:
    upstream_rank: number
model:
  width: 8
  heads: 2
train:
  epochs: 2
data:
  train: log.parquet
  items: items.parquet
rank:
  rules:
  - column: brand
    at_most: 1
    within: 2
  - column: tags
    exclude:
    - u4
  value:
    gmv: 1
    margin: 2
  competition: 0.3
gate:
- label: order
  metric: logloss
  tolerance: 0.02
amounts:
  margin: quality
