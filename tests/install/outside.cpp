#include <fuseline/fuseline.h>

int main() {
  fuseline::save(fuseline::parse(R"(
      graph(%x : Float(*, 2)):
        %y : Tensor = aten::mul(%x, %x)
        return (%y))"),
                 "square.ir");

  float data[] = {1, 2, 3, 4, 5, 6};
  const fuseline::Tensor x(fuseline::DType::kFloat32, {3, 2}, {2, 1}, data);
  const fuseline::Program program = fuseline::compile(fuseline::load("square.ir"), {x});
  return program({x})[0].as<fuseline::Tensor>().at(5).real() == 36 ? 0 : 1;
}
