// Lets Python fill a kernel's struct by name.
#pragma once

#include <string>
#include <string_view>

// Lists all fields of the struct that it stands in, in their order.
#define NAMED_FIELDS(...) \
  void name_fields(::attention::FieldNames& names) const { names.add(#__VA_ARGS__, __VA_ARGS__); }

namespace attention {

class FieldNames {
 public:
  // Spells the names as `Kernel::parameters` has them. A field that is left out, or out of order, cuts the text short.
  template <typename Params>
  static std::string of() {
    const Params params{};
    FieldNames names;
    names.next = reinterpret_cast<const char*>(&params);
    params.name_fields(names);
    return names.text;
  }

  // `names` are separated by commas.
  template <typename... Fields>
  void add(std::string_view names, const Fields&... fields) {
    (add_first(names, fields), ...);
  }

 private:
  template <typename Field>
  void add_first(std::string_view& names, const Field& field) {
    const std::string name(names.substr(0, names.find(',')));
    names.remove_prefix(name.size() == names.size() ? name.size() : name.size() + 2);
    if constexpr (requires { &Field::name_fields; }) {
      text += name + "{";
      field.name_fields(*this);
      text += "}";
    } else if (reinterpret_cast<const char*>(&field) == next) {
      text += name + " ";
      next += sizeof(Field);
    } else {
      next = nullptr;
    }
  }

  std::string text;
  const char* next;
};

}  // namespace attention
