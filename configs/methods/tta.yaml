# Six views of each image, for evaluate, predict or calibrate.
tta: {flip: true, scales: [0.8, 1, 1.25]}
