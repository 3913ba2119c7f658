// What must be the same for a record to mean the same: the model's name, layers and states.
#pragma once

#include "model/model.h"
#include "pagedkv/cache.h"
#include "store/record/record.h"

namespace pagedkv {

/// As fields of a record. The page size, threads, rewind and device are no part of it.
Metadata describe_model(const CacheOptions& options, const Model& model);

/// Errors: BadRecord, naming the first difference.
void check_identity(const RecordReader& record, const Metadata& identity);

}  // namespace pagedkv
