# Teaches a trained detector the uncertainty that a sampler finds for its boxes.
# Give --weights, --distill.teacher.weights, --data and --out.
freeze: detector
optimizer: {lr: 0.005, warmup_epochs: 1}
distill: {teacher: {weights: []}}
