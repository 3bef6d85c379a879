// The fast paths of torch's writes through an index. A fast path (fast_path.h) takes an operator's
// usual calls in C++, and returns false to leave a call to the *cover*, the Python function that
// defines the results.
//
// Where the index names an element more than once, an accumulating write adds the values in their
// order, and otherwise the last value wins. torch_reduce_ops/_operators/groups/covers/ has the
// covers.
//
// *The switch* is what reroutes torch's operators under `invariant` or `override_torch`. Its
// namespace is `the_switch`, since `switch` is a keyword. A fast path ends a call by returning
// `call.finish(result)`, or `call.finish_with_original_kernel()`, which runs torch's own kernel on
// the arguments as they then are. Both return true.
#include "switch/fast_path.h"

namespace redux::the_switch {
namespace {

bool is_index_for(const Tensor& index, const Tensor& target) {
  const c10::ScalarType dtype = index.scalar_type();
  return (dtype == at::kLong || dtype == at::kInt) && index.device() == target.device();
}

// Returns, for each entry of a 1-D index, the values of the last entry that equals it. For index
// [5, 2, 5] and values [a, b, c] that is [c, b, c], so racing writes to element 5 all write c. The
// index runs along `dim` of the values, and picks among `target_size` elements.
Tensor winning_values(const Tensor& values, int64_t dim, const Tensor& index, int64_t target_size) {
  static const OperatorHandle last_writes = our_operator("redux::_last_writes");
  if (index.numel() <= 1) return values;
  const Tensor positions =
      call_operator(last_writes, {index, /*dim=*/0, target_size})[0].toTensor();
  bool may_repeat = !positions.is_cpu();  // Reading a GPU's memory would wait for it.
  for (int64_t entry = 0; entry < positions.numel() && !may_repeat; ++entry)
    may_repeat = positions.const_data_ptr<int64_t>()[entry] != entry;
  return may_repeat ? values.index_select(dim, positions) : values;
}

// Whether `add_into` takes these tensors as they are.
bool can_add(const Tensor& target, const Tensor& index, const Tensor& values) {
  return is_float(target.scalar_type()) && values.scalar_type() == target.scalar_type() &&
         is_index_for(index, target) && index.numel() > 0 && target.numel() > 0 &&
         !values.is_alias_of(target) && !index.is_alias_of(target);
}

// Adds the scaled values into the target, and returns it. `like` names the operator of torch whose
// rules the index follows. For "index_add" it is 1-D, and for "scatter" it has an entry per value.
// "index_put" is as "index_add", but negative entries count from the end and the values broadcast.
Tensor add_into(Tensor target, const Tensor& index, const Tensor& values, int64_t dim,
                const char* like, double scale = 1) {
  static const OperatorHandle scatter = our_operator("redux::_scatter_");
  call_operator(scatter,
                {target, index, values, dim, like, /*op=*/"sum", /*include_self=*/true, scale});
  return target;
}

// `index_add` or `scatter_add`. The arguments are target, dim, index and values. `index_add` also
// has alpha.
template <bool kIsIndexAdd, bool kInPlace>
bool add_along_dim(const Call& call) {
  const Tensor &target = call.tensor(0), &index = call.tensor(2), &values = call.tensor(3);
  const int64_t dim = call.arguments[1].toInt();
  const c10::Scalar alpha = kIsIndexAdd ? call.arguments[4].toScalar() : 1;
  if (!can_add(target, index, values) || alpha.isComplex()) return false;
  const Tensor result = kInPlace ? target : target.clone(c10::MemoryFormat::Contiguous);
  const char* const like = kIsIndexAdd ? "index_add" : "scatter";
  return call.finish(add_into(result, index, values, dim, like, alpha.toDouble()));
}

// The arguments are target, dim, index and values.
bool index_copy(const Call& call) {
  const Tensor &target = call.tensor(0), &index = call.tensor(2), &values = call.tensor(3);
  const int64_t dim = call.arguments[1].toInt(), rank = target.dim();
  if (!is_index_for(index, values) || index.dim() != 1 || values.dim() != rank || dim < -rank ||
      dim >= rank || values.size(dim) != index.numel())
    return false;
  call.set_argument(3, winning_values(values, dim, index, target.size(dim)));
  return call.finish_with_original_kernel();
}

// Takes the calls of `scatter` that have no race. The arguments are target, dim, index and values.
bool scatter(const Call& call) {
  const Tensor &target = call.tensor(0), &index = call.tensor(2);
  const int64_t dim = call.arguments[1].toInt();
  const bool has_one_entry = dim >= -index.dim() && dim < index.dim() && index.size(dim) <= 1;
  // torch's CPU kernel gives all entries along `dim` at one position to one thread, which writes
  // them in order. With a single entry along `dim`, no two writes can collide on any device.
  return (target.is_cpu() || has_one_entry) && call.finish_with_original_kernel();
}

// Takes `target[indices] = values` for masks, for a single value, and for 1-D indices into
// neighbouring dims. The arguments are target, indices, values, accumulate and unsafe.
bool index_put(const Call& call) {
  const Tensor &target = call.tensor(0), &values = call.tensor(2);
  const bool accumulates = call.arguments[3].toBool();
  c10::SmallVector<Tensor, 4> indices;
  int64_t first_dim = 0;  // The first dim that has an index, and not a `:`.
  bool are_masks = true, has_gap = false;
  for (const c10::IValue& subscript : call.arguments[1].toListRef()) {
    if (is_tensor(subscript)) {
      indices.push_back(subscript.toTensor());
      are_masks &= indices.back().scalar_type() == at::kBool;
    } else if (indices.empty()) {
      ++first_dim;
    } else {
      has_gap = true;
    }
  }
  // Masks name no element twice, and with a single value it does not matter which write wins.
  if (!accumulates && (are_masks || values.numel() <= 1)) return call.finish_with_original_kernel();

  const auto is_flat = [&](const Tensor& index) {
    return is_index_for(index, target) && index.dim() == 1 && index.sizes() == indices[0].sizes();
  };
  const int64_t end_dim = first_dim + indices.size();
  if (are_masks || has_gap || end_dim > target.dim() || target.numel() == 0 ||
      values.device() != target.device() || !std::all_of(indices.begin(), indices.end(), is_flat))
    return false;
  c10::DimVector values_shape(target.sizes());
  values_shape.erase(values_shape.begin() + first_dim + 1, values_shape.begin() + end_dim);
  values_shape[first_dim] = indices[0].numel();
  if (values.sizes() != c10::IntArrayRef(values_shape)) return false;

  if (accumulates) {
    return indices.size() == 1 && can_add(target, indices[0], values) &&
           call.finish(add_into(target, indices[0], values, first_dim, /*like=*/"index_put"));
  }
  // The flat index counts through the indexed dims as if they were one: with sizes (4, 5), indices
  // (2, 3) become 2 * 5 + 3. A negative first index makes the flat index negative too, and it then
  // counts from the end: (-1, 3) becomes -2, which is element 18 of 20.
  Tensor flat_index = indices[0];
  int64_t flat_size = target.size(first_dim);
  for (int64_t dim = first_dim + 1; dim < end_dim; ++dim) {
    const int64_t size = target.size(dim);
    flat_index = indices[dim - first_dim].remainder(size).add(flat_index.to(at::kLong), size);
    flat_size *= size;
  }
  call.set_argument(2, winning_values(values, first_dim, flat_index, flat_size));
  return call.finish_with_original_kernel();
}

// These are the names by which covers ask for a fast path, and not names of torch's operators. The
// covers use "index_copy" and "scatter" for the in-place forms too. "index_put" serves only
// `_index_put_impl_`, which is in place, and which torch's other forms of `index_put` call.
const RegisterFastPath kIndexedWrites[] = {
    {"index_add", add_along_dim</*kIsIndexAdd=*/true, /*kInPlace=*/false>},
    {"index_add_", add_along_dim</*kIsIndexAdd=*/true, /*kInPlace=*/true>},
    {"scatter_add", add_along_dim</*kIsIndexAdd=*/false, /*kInPlace=*/false>},
    {"scatter_add_", add_along_dim</*kIsIndexAdd=*/false, /*kInPlace=*/true>},
    {"index_copy", index_copy},
    {"scatter", scatter},
    {"index_put", index_put},
};

}  // namespace
}  // namespace redux::the_switch
