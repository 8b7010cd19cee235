# Losses that are a formula of each target's score.

# A difference of log-probabilities is cut at 20, so that a token of no probability gives a finite loss.
fn probability_ratio(difference) = exp(min(difference, 20))

# An unbiased estimate of the KL divergence from a policy whose log-probability is `distance` higher.
fn divergence(distance) = expm1(min(distance, 20)) - min(distance, 20)

loss ppo(
  clip = 0.2, clip_low = clip, clip_high = clip, kl = 0, entropy = 0,
  importance_weights = false, average = token, temperature = 1,
) {
  clip_low >= 0
  clip_high >= 0
  kl >= 0
  entropy >= 0
  average = average
  temperature = temperature
  let is_weighted = importance_weights
  input old_logprobs = per_token
  input advantages = per_token
  input ref_logprobs = per_token
  input importance_weights = per_token

  let ratio = probability_ratio(logprob - old_logprobs)
  let free = -advantages * ratio
  let held = -advantages * clamp(ratio, 1 - clip_low, 1 + clip_high)
  let term = if(is_weighted, importance_weights, 1) * if(held > free, held, free)
  let distance = divergence(if(kl == 0, old_logprobs, ref_logprobs) - logprob)
  metric clip_fraction = held > free
  metric kl = distance
  metric entropy = entropy()
  out = term + if(kl == 0, 0, kl * distance) - if(entropy == 0, 0, entropy * entropy())
}

loss grpo(
  clip = 0.2, clip_low = clip, clip_high = clip, kl = 0, entropy = 0,
  importance_weights = false, average = sequence, temperature = 1,
) {
  out = ppo(
    clip_low = clip_low, clip_high = clip_high, kl = kl, entropy = entropy,
    importance_weights = importance_weights, average = average, temperature = temperature,
  )
}

loss value_mse(clip = none) {
  clip > 0
  input returns = per_token
  input old_values = per_token
  let free = value - returns
  let held = if(clip == none, none, old_values + clamp(value - old_values, -clip, clip) - returns)
  let is_clipped = if(clip == none, none, (abs(value - old_values) > clip) * (abs(held) > abs(free)))
  metric clip_fraction = is_clipped
  out = if(clip == none, free, if(is_clipped, held, free)) ^ 2 / 2
}

# What `serve` trains by. Its columns choose each token's terms, so one plan has the losses of all requests.
loss served() {
  average = sum
  input old_logprobs = per_token
  input of_logprob = per_token
  input of_clipped_ratio = per_token
  input of_weighted_logprob = per_token
  input of_distance = per_token
  input lowest_ratio = per_token
  input highest_ratio = per_token

  let distance = logprob - old_logprobs
  let ratio = probability_ratio(distance)
  let clipped = clamp(ratio, lowest_ratio, highest_ratio)
  let free = -of_clipped_ratio * ratio
  let held = -of_clipped_ratio * clipped
  let linear = (of_logprob + of_weighted_logprob * detach(clipped)) * logprob
  out = if(held > free, held, free) - linear + of_distance * distance ^ 2 / 2
}
