#include "ops/box_voting.h"

#include "ops/cuda/launch_context.h"

namespace focusops::ops {
namespace {

struct CudaBackend {
  template <class T>
  static void run(const BatchCandidates<T>& batch, const BoxVotingParams<T>& voting,
                  const Tensor& like) {
    cuda::vote_boxes(batch, voting, make_launch_context(like));
  }

  template <class Storage, class T>
  static void run(const PredictionView<Storage>& prediction, const BoxVotingParams<T>& voting,
                  const Tensor& like) {
    cuda::vote_detections(prediction, voting, make_launch_context(like));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(focusops, FOCUSOPS_CUDA_KEY, library) {
  library.impl("vote_boxes", TORCH_BOX(vote_boxes<CudaBackend>));
  library.impl("vote_detections", TORCH_BOX(vote_detections<CudaBackend>));
}

}  // namespace focusops::ops
