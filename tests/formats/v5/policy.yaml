rules: [{column: stock, exclude: {below: 1}, when: {country: [TH]}}]
