#!/bin/sh -e
# A network of your own, from training to a 3D image. Run it in a copy of this folder.
wirelap train pretrain.toml -o runs/pretrained
wirelap simulate finetune.toml --seed 1 --events 4 -o frames/first.h5
wirelap simulate finetune.toml --seed 2 --events 4 -o frames/second.h5
wirelap train finetune.toml -o runs/tuned
wirelap evaluate runs/tuned --model mine.py:Net --displays 0
wirelap predict runs/tuned 'frames/*.h5' --model mine.py:Net --charge tight_lf -o 'roi/{name}.h5'
wirelap image toy 'roi/*.h5' --tag dnnsp -o 'images/{name}.h5'
