columns:
  page: page
  item: item
  position: position
  user: user
  time: time
  price: price
labels:
- click
- order
groups:
  user:
    country: category
    age:
      kind: number
      encoding: linear
  item:
    item: category
    brand: category
    price:
      kind: number
      encoding: bucket
    tags:
      kind: tags
      max_length: 4
  cross:
    quality: number
  behaviour:
    before:
      kind: history
      max_length: 6
  vectors:
    vec: vector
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
