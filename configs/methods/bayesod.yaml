# Fuses the anchors that NMS would discard, for evaluate, predict or calibrate.
fusion: {rule: bayesod}
