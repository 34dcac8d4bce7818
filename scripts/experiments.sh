#!/usr/bin/env bash
# Run one of the papers' experiments over its datasets and seeds, and print its table. A finished run is checked and kept.
#
#   scripts/experiments.sh losses --data-root /data          # further flags go to every run
#   DATASETS="cub pets" SEEDS=0 RUNS=runs scripts/experiments.sh main
#   LIST=1 scripts/experiments.sh main > commands.txt        # run nothing, and list the training commands, one a line
#
# docs/reproducing.md maps each table and figure to an experiment.
set -euo pipefail
here=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python}
experiment=${1:-}
extra=("${@:2}")
folders=()

run() { # SCRIPT NAME FLAGS...: experiments that share a NAME share its runs
  for dataset in ${DATASETS:-$datasets}; do
    for seed in ${SEEDS:-0 1 2}; do
      out=${RUNS:-runs}/$dataset-$2-seed$seed
      folders+=("$out")
      command=("$python" "$here/train_$1.py" --dataset "$dataset" --seed "$seed" --out "$out" "${@:3}" ${extra[@]+"${extra[@]}"})
      if [ -n "${LIST:-}" ]; then
        printf '%q ' "${command[@]}"; echo
      else
        "${command[@]}" >&2
      fi
    done
  done
}
ssr2() { run ssr2 "$@" --curves; }
vlc() { run vlc "$@"; }
trains() { [[ -z ${LIST:-} && " ${extra[*]-} " != *" --fetch "* ]]; }
figure() { # NAME KIND FLAGS...: of the runs so far, or of those on the dataset $on
  trains || return 0
  local shown=()
  for folder in "${folders[@]}"; do
    [[ -n ${on:-} && ${folder##*/} != "$on"-* ]] || shown+=("$folder")
  done
  "$python" "$here/figures.py" "$2" "${shown[@]}" "${@:3}" --out "${FIGURES:-figures}/$1.png"
}
paper_s() { # DATASET: the one that the paper shows, or if DATASETS leaves it out, their first
  local chosen=(${DATASETS:-$datasets})
  [[ " ${chosen[*]} " == *" $1 "* ]] && echo "$1" || echo "${chosen[0]}"
}

fine="cub scars pets flowers"
six="cifar100 imagenet100 cub scars aircraft herbarium19"
columns=all,old,new
case $experiment in
  main) datasets="cifar10 cifar100 imagenet100 imagenet1k $fine"
    ssr2 ssr2; figure accuracy curves --y all,old,new
    ssr2 textgcd --method textgcd ;;
  lexicon) datasets=$fine columns=all,removed.tags,removed.attributes
    for method in ssr2 textgcd; do
      ssr2 $method --method $method
      ssr2 $method-no-names --method $method --drop-class-names
      [ -n "${DATASETS:-}" ] || DATASETS=flowers ssr2 $method-deduplicated --method $method --tags Lexicon_tags_deduplicated.csv
    done ;;
  losses) datasets="cifar10 cifar100 $fine" columns=all,old,new,measures.image.rho,measures.text.rho
    ssr2 ssr2; ssr2 contrastive --representation contrastive
    ssr2 none-clip --representation none --alignment clip
    ssr2 contrastive-clip --representation contrastive --alignment clip
    on=$(paper_s scars) figure consistency curves --y rho_image,rho_text
    on=$(paper_s pets) figure tsne tsne
    on=$(paper_s flowers) figure rank curves --y rank_old_image,rank_new_image
    ssr2 frozen --representation none --encoder-lr 0
    ssr2 none-cico --representation none --alignment cico
    ssr2 contrastive-cico --representation contrastive --alignment cico
    ssr2 ssr2-clip --alignment clip; ssr2 ssr2-cico --alignment cico ;;
  nu) datasets=flowers
    ssr2 ssr2-clip --alignment clip
    for nu in ${VALUES:-0 0.1 0.5 2}; do ssr2 "nu$nu" --alignment clip --nu "$nu"; done
    figure nu sweep --by nu ;;
  retrievers) datasets="scars flowers"
    ssr2 ssr2; ssr2 ssr2-clip --alignment clip
    for model in L-14-laion2B-s32B-b82K B-16-laion2B-s34B-b88K; do
      ssr2 "${model:0:4}" --retriever "laion/CLIP-ViT-$model"
      ssr2 "${model:0:4}-clip" --retriever "laion/CLIP-ViT-$model" --alignment clip
    done ;;
  image-only) datasets="cifar10 cifar100 $fine"
    vlc gcd --method gcd; vlc gcd-ssr2 --method gcd --representation ssr2
    ssr2 simgcd --method simgcd; ssr2 simgcd-ssr2 --method simgcd --representation ssr2 ;;
  eps) datasets="cifar10 cifar100 $fine"
    ssr2 ssr2
    for eps in ${VALUES:-0.05 0.1 0.2 1}; do ssr2 "eps$eps" --eps "$eps"; done
    figure eps sweep --by eps ;;
  alpha) datasets=$fine
    ssr2 ssr2
    for alpha in ${VALUES:-0.1 0.3 0.7 0.9}; do ssr2 "alpha$alpha" --alpha "$alpha"; done
    figure alpha sweep --by alpha ;;
  wrong-k) datasets=flowers columns=k,clusters_in_use,all,nmi,ari
    ssr2 ssr2
    for k in ${VALUES:-60 80 100 104 120 150 204}; do ssr2 "k$k" --num-classes "$k"; done
    figure wrong-k sweep --by num_classes --y all,nmi,ari ;;
  vlc) datasets=$six columns=all,old,new,k,estimated_k.all,estimated_k.old,estimated_k.new,estimated_k.k
    vlc vlc; figure k k; figure words words
    vlc gcd-clip --method gcd --image-encoder ViT-B/16 ;;
  vlc-spaces) datasets=imagenet100
    columns=$(echo measures.frozen_{image,text}.{variance_ratio,silhouette} | tr ' ' ,)
    vlc vlc ;;
  vlc-inductive) datasets=$six columns=all,old,new,k,estimated_k.all,estimated_k.old,estimated_k.new,estimated_k.k
    vlc vlc-inductive --inductive
    vlc gcd-inductive --method gcd --inductive ;;
  vlc-losses) datasets=imagenet100
    vlc vlc; vlc vlc-unsupervised --supervised-weight 0
    for loss in infonce clip separate; do vlc "vlc-$loss" --cross-loss $loss; done ;;
  vlc-branches) datasets=imagenet100
    vlc vlc
    for pair in none,mean attention,mean attention,mean-head none,attention head,attention; do
      vlc "vlc-${pair/,/-}" --image-branch "${pair%,*}" --text-pooling "${pair#*,}"
    done ;;
  vlc-memory) datasets=imagenet100 columns=all,old,new,removed.words
    vlc vlc; vlc vlc-no-names --drop-class-names ;;
  vlc-swap) datasets="imagenet100 scars"
    vlc vlc; vlc vlc-no-swap --no-text-swap ;;
  vlc-words) datasets=imagenet100
    vlc vlc
    for k in ${VALUES:-5 15 20 30}; do vlc "vlc-words$k" --num-words "$k"; done
    figure num-words sweep --by num_words --y all,old,new ;;
  baselines) datasets=$six
    for method in cms selex; do vlc $method --method $method; done ;;
  frozen) datasets=$six
    for method in kmeans sskmeans ward; do vlc $method --method $method; done ;;
  *) echo "error: give one of these experiments:" $(sed -n 's/^  \([a-z-]*\)) datasets=.*/\1/p' "$0") >&2; exit 2 ;;
esac
trains || exit 0
"$python" "$here/eval.py" "${folders[@]}" --columns "$columns" --format "${FORMAT:-text}"
if [[ $experiment == vlc* && " ${extra[*]-}" != *" --captions"* ]]; then
  echo "VLC's words here are WordNet's nouns. The published figures use CC12M's captions: give --captions FILE for those."
fi
